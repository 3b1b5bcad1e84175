"""What an operator sees: resource use, isolation of tenants, and delays."""
