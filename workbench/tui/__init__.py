"""The full-screen interfaces, built on Textual: the training dashboard, and in `browser` the tensor browser.

`dashboard` is the application. It has two main screens: `run_list`, and `run_screen`, which shows one `Pane`
at a time. Users know the panes as views. Their widgets draw their own lines of text, as `canvas` explains.
"""
