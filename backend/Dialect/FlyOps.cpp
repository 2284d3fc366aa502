#include "Dialect/Fly.h"

#include "Dialect/FlyEnums.cpp.inc"
#define GET_OP_CLASSES
#include "Dialect/FlyOps.cpp.inc"
