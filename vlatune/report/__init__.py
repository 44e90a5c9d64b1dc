"""Presents results: terminal tables, progress bars, and the HTML report with its CSV and JSON.

- `page` writes the report, from the template `page.html`.
- `findings` gathers what the report says about one run, and `standings` compares several runs.
- `figures` chooses the report's figures, and `plots` draws them. `exports` writes CSV and JSON.
- `terminal` prints each command's closing table. `columns` formats the tables of both.
- `fans` draws the picture for `vlatune spread`, and `progress` shows progress bars.
"""
