"""Generated pipelines, run call by call on a simulated clock under the real meter and allocator.

`cases` makes them, `world` runs them, `truth` works out the right answers from their real costs,
and `scoring` compares. `python -m benchmarks.simulation` prints the result.
"""
