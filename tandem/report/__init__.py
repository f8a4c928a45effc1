"""`report.html`: one page that needs no other file, for one run or several."""
