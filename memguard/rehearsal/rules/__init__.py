"""Rules, for what a sample can't tell: those for Python and for any table, and the adapters'.

A rule takes a call and the run's context. It returns ``PASS``, a ``SizeOverride`` under which the
call is to be measured, or the call's value.
"""
