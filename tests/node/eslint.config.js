import js from "@eslint/js";
import globals from "globals";
import typescript from "typescript-eslint";

export default [
  js.configs.recommended,
  { ignores: ["api/console/**"], languageOptions: { globals: globals.nodeBuiltin } },
  ...typescript.configs.recommended.map((config) => ({ ...config, files: ["api/console/**/*.{ts,tsx}"] })),
];
