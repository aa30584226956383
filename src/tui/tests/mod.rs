//! Tests of the console as a whole, without a terminal or an orchestrator.
