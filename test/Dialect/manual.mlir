// The example in the manual compiles.
// RUN: sed -n '/^tide.graph/,/^}/p' %S/../../docs/formats.md | lowtide-compile -o %t.program
