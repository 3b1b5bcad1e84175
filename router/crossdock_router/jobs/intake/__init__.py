"""From an uploaded file to a checked job."""
