"""What on-call looks at: how things stand here and on other hosts, metrics and alerts, and an incident's account."""
