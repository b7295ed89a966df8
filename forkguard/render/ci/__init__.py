"""The formats that CI systems read. Each renders an Outcome, for `report` and `explain` alike."""
