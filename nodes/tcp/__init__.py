"""A small TCP (RFC 9293) with window scaling and NewReno, as synchronous engines."""
