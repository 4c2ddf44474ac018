"""matmill within other libraries. Nothing here imports one before it is needed."""
