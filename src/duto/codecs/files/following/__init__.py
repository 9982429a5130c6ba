"""Reads records as they arrive, from a stream or from a file that grows."""

from duto.codecs.files.following.follower import Follower

__all__ = ["Follower"]
