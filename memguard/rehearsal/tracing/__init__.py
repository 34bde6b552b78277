"""Makes every call, operator, subscript and loop of the user's code report to the rules."""
