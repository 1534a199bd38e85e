# Only the float engines run.
scheme: none
