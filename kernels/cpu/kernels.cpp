#include <nanobind/nanobind.h>
NB_MODULE(MODULE_NAME, module) {}
