"""One answer from many attempts: keeping what an engine has written, and going on from it."""
