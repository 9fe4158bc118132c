"""One package for each kind of machine. Each has a module `backend` that answers the Backend protocol."""
