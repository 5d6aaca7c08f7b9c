"""Plans a loss whose Python code is never traced.

A loss is arithmetic on the logits, amid logging, timers and branches that no tracer gets through.
So it runs as written, but a product that is far larger than its input is only noted, and so is all
that is computed from it. When the code needs a number, the noted operations run as one planned
graph, which streams the product. `values` has the notes, `tensor` what the code holds in their
place, `replay` runs them, and `session` decides what is noted.
"""
