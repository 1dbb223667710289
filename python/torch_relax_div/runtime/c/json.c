/* Reads JSON where it lies. The text ends with a 0, which no function passes. */
#include "internal.h"

#define GAPS " \t\r\n,:"

size_t trd_json_length(const char* value) {
  const char* at = value;
  if (!strchr("\"[{", *at)) return strcspn(at, GAPS "]}");
  bool is_in_string = false;
  for (int depth = 0; *at && (at == value || depth || is_in_string); at++)
    if (*at == '"')
      is_in_string = !is_in_string;
    else if (is_in_string)
      at += *at == '\\' && at[1];
    else
      depth += (*at == '[' || *at == '{') - (*at == ']' || *at == '}');
  return at - value;
}

static const char* item_at(const char* at) {
  at += strspn(at, GAPS);
  return strchr("]}", *at) ? NULL : at;
}

const char* trd_json_first(const char* container) {
  return container && (*container == '[' || *container == '{') ? item_at(container + 1) : NULL;
}

const char* trd_json_next(const char* item) {
  return item ? item_at(item + trd_json_length(item)) : NULL;
}

int trd_json_count(const char* container) {
  int count = 0;
  TRD_EACH (item, container) {
    count++;
  }
  return count;
}

bool trd_json_is(const char* value, const char* text) {
  bool is_quoted = value && *value == '"';
  return value && !strncmp(value + is_quoted, text, strlen(text)) &&
         trd_json_length(value) == strlen(text) + 2 * is_quoted;
}

const char* trd_json_field(const char* object, const char* key) {
  TRD_EACH (item, object) {
    bool is_found = trd_json_is(item, key);
    item = trd_json_next(item);
    if (is_found) return item && strncmp(item, "null", 4) ? item : NULL;
  }
  return NULL;
}

int64_t trd_json_integer(const char* value, int64_t otherwise) {
  return value ? strtoll(value, NULL, 10) : otherwise;
}

/* The code of the "\uXXXX" that `at` starts with, or -1. */
static long escaped(const char* at) {
  char digits[5] = {0};
  bool is_whole = !strncmp(at, "\\u", 2) && strnlen(at, 6) == 6;
  return is_whole ? strtol(memcpy(digits, at + 2, 4), NULL, 16) : -1;
}

void trd_json_decode(const char* string, char* text) {
  static const char letters[] = "bfnrt", controls[] = "\b\f\n\r\t";
  for (const char *at = string + 1, *end = string + trd_json_length(string) - 1; at < end;) {
    long code = escaped(at);
    if (code < 0) {
      const char* letter = *at == '\\' ? strchr(letters, *++at) : NULL;
      *text++ = letter ? controls[letter - letters] : *at;
      at++;
      continue;
    }
    if (code >> 10 == 0xd800 >> 10 && escaped(at + 6) >> 10 == 0xdc00 >> 10) {
      at += 6;
      code = 0x10000 + ((code & 1023) << 10 | (escaped(at) & 1023));
    }
    int more = (code > 0x7f) + (code > 0x7ff) + (code > 0xffff); /* Bytes of UTF-8. */
    *text++ = more ? (0xff80 >> more & 255) | code >> 6 * more : code;
    while (more--) *text++ = 0x80 | (code >> 6 * more & 63);
    at += 6;
  }
  *text = 0;
}
