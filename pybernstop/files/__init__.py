"""Reading measurements and writing results. Each format's library is imported on first use.

Each format has a context manager ``open_*``, which yields an `Entry` for each array in the file.
"""
