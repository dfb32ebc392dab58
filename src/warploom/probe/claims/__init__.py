"""One module a claim: how it is measured, and what the measurements must be for it to hold."""
