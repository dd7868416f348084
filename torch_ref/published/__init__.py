"""The four originals under their own names, numerical defects included. `docs/defects.md` explains the ids.

Everything computes in the dtype of the networks, so `.double()` on them gives float64.
"""
