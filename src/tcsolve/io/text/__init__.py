"""The reader of delimited text, such as CSV.

`lines` drops comments, `dialect` splits the lines into cells, and `outline` finds the entries among the
titles, headers and labels. `table` returns each possible reading, and `tcsolve.io.system` chooses one.
"""
