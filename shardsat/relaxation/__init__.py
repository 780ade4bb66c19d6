"""A lower bound for a candidate of the outer search, in milliseconds: the relaxation of a coarse copy of each block.

The copy forgets the order of the axes on a dim, and takes the dims that count tokens for one. Every plan maps onto it
at no higher cost. docs/search.md gives the argument.
"""
