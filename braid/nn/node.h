#pragma once

#include <braid/ops/node.h>
