from median import median

assert median([7]) == 7
assert median([9, 1, 2]) == 2
assert median([10, 1, 3, 2]) == 2.5
