"""The link on UCX: all the code that touches UCXX."""
