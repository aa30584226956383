#!/bin/sh
# Stands in for a model that proposes a fix. One of these five is right.
case $TORPOR_RACE_INDEX in
1) fix='ordered[middle - 1]' ;;
2) fix='sum(ordered) / len(ordered)' ;;
3) fix='(ordered[middle] + ordered[middle - 1]) / 2' ;;
4) fix='(ordered[middle] + ordered[~middle]) / 2' ;;
*) fix='(ordered[middle] + ordered[~middle]) // 2' ;;
esac
sed -i "s|return .*|return $fix|" median.py
