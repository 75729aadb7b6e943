"""The data as centred, scaled and weighted, offered as products with no full copy.

Dense, sparse and partitioned data differ here and nowhere else.
"""
