"""The steps of a fit put together: check, centre, solve, finish."""
