"""Whether answers that are cut on a real engine resume correctly."""
