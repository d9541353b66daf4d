"""The console's tabs, one to a module.

A page creates its components when it is constructed. Its `show` method, or `check` on the Start page, returns one
value for each component in its `outputs`, in the same order.
"""
