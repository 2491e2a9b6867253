"""Where two runs, or the ranks of one, begin to compute different values."""
