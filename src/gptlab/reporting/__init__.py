"""Reading directories into a study, and showing its verdict: wording, tables, plots, the page."""
