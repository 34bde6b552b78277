"""Samples of the data, what they stand for, and the keys of the whole columns behind them."""
