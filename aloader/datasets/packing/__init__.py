"""``pack``: documents of any lengths as rows of one length."""
