"""Lower bounds in milliseconds, from a coarse copy of each kind of block. docs/search.md gives the arguments.

The copy forgets the order of the axes on a dim, and takes the dims that count tokens for one. Every plan maps onto it
at no higher cost.
"""
