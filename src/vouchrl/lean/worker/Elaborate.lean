import Gate

/-! Running a file's commands, and collecting what it declared. This happens in a fork. -/
open Lean Elab

namespace Vouch

structure Note where
  severity : String
  line : Nat
  column : Nat
  text : String
  deriving ToJson, FromJson

/-- What a fork says of a file, beside its declarations. It can only ever count against a candidate. -/
structure Report where
  stage : String := ""
  refusal : Option Refusal := none
  messages : Array Note := #[]
  deriving ToJson, FromJson, Inhabited

def mostMessages := 8
def longestMessage := 2000

def addMessages (notes : Array Note) (log : MessageLog) : IO (Array Note) := do
  let mut notes := notes
  for message in log.toList do
    let isError := message.severity == .error
    -- Room is kept for errors, so that warnings cannot crowd them out.
    if notes.size < (if isError then 2 * mostMessages else mostMessages) && !message.isSilent then
      let severity := if isError then "error" else if message.severity == .warning then "warning" else "info"
      let text := ((← message.data.toString).take longestMessage).toString
      notes := notes.push { severity, line := message.pos.line, column := message.pos.column, text }
  return notes

/--
With `Elab.async` on, errors would arrive after the loop has moved on. Lean's own tactics and macros are compiled into
its library, but by default they are interpreted all the same.
-/
def options : Options := Elab.async.set {} false |>.setBool `interpreter.prefer_native true

structure Job where
  source : String
  gated : Bool := false
  /-- The commands within so many bytes pass the gate. -/
  trusted : Nat := 0
  /-- Whether Lean's kernel checks each declaration as it is made. The audit's checks them in any case. -/
  checked : Bool := true
  /-- Whether the declarations are sent back. -/
  wanted : Bool := true
  deriving ToJson, FromJson

/-- A file up to its first theorem. The proofs of a group usually share that. -/
structure Preamble where
  /-- With the theorem's keyword, which shows that the command before it has ended. -/
  text : String
  checked : Bool
  position : Parser.ModuleParserState
  state : Command.State
  notes : Array Note

def stopped (stage code detail : String) (messages : Array Note) : Report := { stage, refusal := some ⟨code, detail⟩, messages }

def begin (base : Environment) (job : Job) (input : Parser.InputContext) : IO (Except Report Preamble) := do
  let (header, position, log) ← Parser.parseHeader input
  if log.hasErrors then return .error (stopped "parse" "syntax_error" "in the header" (← addMessages #[] log))
  if job.gated then
    let modules := (HeaderSyntax.imports header).map (·.module)
    if !modules.contains `Init then return .error (stopped "gate" "changed_imports" "prelude" #[])
    if let some module := modules.find? (base.getModuleIdx? · |>.isNone) then
      return .error (stopped "gate" "changed_imports" s!"import {module}" #[])
  let state := { Command.mkState base {} (debug.skipKernelTC.set options !job.checked) with infoState.enabled := false }
  return .ok { text := "", checked := job.checked, position, state, notes := #[] }

/-- The commands of a file on top of `base`, up to the first that is refused or has an error. -/
def elaborate (base : Environment) (last : IO.Ref (Option Preamble)) (job : Job) : IO (Report × Environment) := do
  let input := Parser.mkInputContext job.source "proof.lean"
  let fits (known : Preamble) :=
    known.checked == job.checked && job.source.startsWith known.text && (!job.gated || known.text.utf8ByteSize ≤ job.trusted)
  let start ← match ← ((← last.get).filter fits).elim (begin base job input) (pure ∘ .ok) with
    | .ok start => pure start
    | .error report => return (report, base)
  let kinds := ((Parser.parserExtension.getState base).categories.find? `command).map (·.kinds) |>.getD {}
  let state ← IO.mkRef start.state
  let mut (position, notes, isInPreamble) := (start.position, start.notes, start.text.isEmpty)
  repeat
    let cmdPos := position.pos
    let slice (first size : Nat) := String.Pos.Raw.extract input.inputString ⟨first⟩ ⟨first + size⟩
    if isInPreamble then
      if let some word := ["theorem ", "lemma "].find? fun word => slice cmdPos.byteIdx word.length == word then
        last.set (some { start with text := slice 0 (cmdPos.byteIdx + word.length), position, notes, state := ← state.get })
        isInPreamble := false
    let { env, scopes, .. } ← state.get
    let { opts, currNamespace, openDecls, .. } := scopes.head!
    let (stx, next, log) := Parser.parseCommand input { env, options := opts, currNamespace, openDecls } position {}
    position := next
    if log.hasErrors then return (stopped "parse" "syntax_error" "" (← addMessages notes log), base)
    if job.gated && position.pos.byteIdx > job.trusted then
      if let some why := Gate.check kinds.contains stx then return (stopped "gate" why.code why.detail notes, base)
    if Parser.isTerminalCommand stx then break
    let context := { cmdPos, fileName := input.fileName, fileMap := input.fileMap, snap? := none, cancelTk? := none }
    state.modify ({ · with messages := {} })
    let run := Command.withInitQuotContext (some (hash cmdPos.byteIdx)) (withLogging (withRef stx (Command.elabCommand stx)))
    if let .error error ← (run context state).toBaseIO then
      return (stopped "elaboration" "lean_error" (← error.toMessageData.toString) notes, base)
    let log := (← state.get).messages
    notes ← addMessages notes log
    if log.hasErrors then return (stopped "elaboration" "lean_error" "" notes, base)
  return ({ messages := notes }, (← state.get).env)

/-- Every constant that `e` names. `Expr.getUsedConstants` leaves out the structure of a projection. -/
unsafe def namedIn (terms : Array Expr) : Array Name := Id.run do
  let mut (todo, seen, names) := (terms, (mkPtrSet : PtrSet Expr), #[])
  while let some e := todo.back? do
    todo := todo.pop
    if seen.contains e then continue
    seen := seen.insert e
    match e with
    | .const name _ => names := names.push name
    | .proj name _ inner => (names, todo) := (names.push name, todo.push inner)
    | .app a b | .lam _ a b _ | .forallE _ a b _ => todo := todo.push a |>.push b
    | .letE _ a b c _ => todo := todo.push a |>.push b |>.push c
    | .mdata _ inner => todo := todo.push inner
    | _ => pure ()
  return names

/-- What a constant rests on. An inductive type rests on its constructors, and they on it. -/
unsafe def dependencies (info : ConstantInfo) : Array Name :=
  namedIn (#[info.type] ++ (info.value? (allowOpaque := true)).toArray) ++ match info with
    | .inductInfo type => (type.ctors ++ type.all).toArray
    | .ctorInfo ctor => #[ctor.induct]
    | .recInfo recursor => recursor.all.toArray
    | _ => #[]

def asDeclaration (env : Kernel.Environment) : ConstantInfo → Option Declaration
  | .axiomInfo d => some (.axiomDecl d)
  | .thmInfo d => some (.thmDecl d)
  | .defnInfo d => some (.defnDecl d)
  | .opaqueInfo d => some (.opaqueDecl d)
  | .inductInfo d => do
    let types ← d.all.mapM fun name => do
      let .inductInfo type ← env.find? name | none
      return { name, type := type.type, ctors := ← type.ctors.mapM fun c => return ⟨c, (← env.find? c).type⟩ }
    return .inductDecl d.levelParams d.numParams types false
  | _ => none

/-- The new declarations that the kernel can check, each after those that it uses. Unsafe ones are left out. -/
unsafe def newDeclarations (env : Kernel.Environment) : Array Declaration :=
  let fresh := env.constants.map₂
  let rec visit (name : Name) : StateM (NameSet × Array Declaration) Unit := do
    let some info := fresh.find? name | return
    if (← get).1.contains name || info.isUnsafe || info.isPartial then return
    let block := if let .inductInfo type := info then type.all else [name]
    if let .ctorInfo ctor := info then visit ctor.induct
    modify fun (seen, done) => (block.foldl (·.insert ·) seen, done)
    for member in block do
      for used in (fresh.find? member).map dependencies |>.getD #[] do visit used
    modify fun (seen, done) => (seen, done ++ (asDeclaration env info).toArray)
  (fresh.forM (m := StateM _) (fun name _ => visit name) |>.run ({}, #[])).2.2

end Vouch
