"""Sites, selections and routing rules as plain validated data."""
