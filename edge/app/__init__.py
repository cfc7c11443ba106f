"""The composition root: builds the services, and joins the bus."""
