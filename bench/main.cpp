#include "tandem/bench/cli/program.h"

int main(int argc, char** argv) { return tandem::bench::run_program(argc, argv); }
