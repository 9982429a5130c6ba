"""The definition of a store, and the state machine that holds each real one to it."""
