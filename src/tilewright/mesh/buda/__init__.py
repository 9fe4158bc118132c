"""What the policies of TT-BUDA share: their list of models, the rules of edges, and the filling of an epoch."""
