"""A thin module for each family of operators: functions, shapes and derivatives."""
