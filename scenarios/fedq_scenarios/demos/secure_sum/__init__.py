"""`fedq demo secure-sum`: one masked sum on a real broker, seen from every side."""
