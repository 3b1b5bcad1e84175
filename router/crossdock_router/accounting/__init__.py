"""Tokens, time and dollars: the ledger, the report and usage against limits."""
