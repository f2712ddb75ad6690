"""Reading measurements and writing results. Each format's library is imported on first use."""
