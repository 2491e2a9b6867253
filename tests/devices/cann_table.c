/* Serves a feature table as CANN's libmsprofiler does. TABLE in the environment chooses a fault. */
#include <stdlib.h>
#include <string.h>

struct record {
  void* vtable;
  char name[64];
  void* info_vtable;
  char compatibility[16], version[16], component[16], component_version[16], message[128];
};
_Static_assert(sizeof(struct record) == 272, "CANN's layout");

#define VTABLE ((void*)-1)

static int is(const char* table) { return getenv("TABLE") && !strcmp(getenv("TABLE"), table); }

#ifdef OLDER
int aclprofGetSupportedFeatures(size_t* count, void** records) {
  static struct record table[] = {{VTABLE, "ATTR", VTABLE, "1", "1", "all", "all", "older call"}};
  *count = 1, *records = table;
  return 0;
}
#endif

#ifdef NEWER
int aclprofGetSupportedFeaturesV2(size_t* count, void** records) {
  static struct record table[] = {
      {VTABLE, "ATTR", VTABLE, "0", "0", "all", "all", "replaced by the next"},
      {VTABLE, "ATTR", VTABLE, "1", "10", "PTA", "master", "newer \xff"},
      {VTABLE, "ATTR", VTABLE, "0", "0", "MindSpore", "all", "another component's"},
      {VTABLE, "ATTR", VTABLE, "0", "0", "PTA", "2.1", "another version's"},
      {VTABLE, "ATTR", VTABLE, "0", "0123456789abcdef", "all", "all", "a field with no end"},
      {VTABLE, "MemoryAccess", VTABLE, "0", "2", "all", "all", "newer, and incompatible"},
      {VTABLE, "Unknown", VTABLE, "1", "1", "all", "all", "not wanted"},
  };
  *count = is("huge") ? (size_t)-1 : sizeof table / sizeof *table;
  *records = is("null") ? NULL : table;
  return is("fails") ? 200007 : 0;
}
#endif
