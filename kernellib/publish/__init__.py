"""Run notebooks with papermill, and turn them into reports that open offline."""
