"""Records a function as a graph of torch's operators, without computing. It rests on private torch APIs.

Torch's own tracer, `make_fx`, takes ten times as long for each operator, and seconds to import what it needs.
"""
