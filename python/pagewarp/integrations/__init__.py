"""Back ends for other libraries. Importing one of these modules registers it."""
